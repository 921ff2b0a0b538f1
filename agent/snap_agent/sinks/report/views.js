// Plays a party's audio from its timeline. Times are in the stream unless named audioTime: the
// audio has long gaps shortened, and `data-jumps` lists [stream time, audio time] after each.
document.addEventListener("click", (event) => {
  const plot = event.target.closest(".plot"), span = event.target.closest("button.span");
  const audio = event.target.closest(".party")?.querySelector("audio");
  if (audio && span) playRange(audio, Number(span.dataset.start), Number(span.dataset.end));
  if (audio && plot) {
    const box = plot.getBoundingClientRect();
    const fraction = Math.max(0, (event.clientX - box.left) / box.width);
    playRange(audio, Number(plot.dataset.start) + fraction * plot.dataset.seconds, Infinity);
  }
});
document.addEventListener("timeupdate", (event) => movePlayheads(event.target), true);

function getJumps(audio) {
  return [[0, 0], ...JSON.parse(audio.dataset.jumps)];
}

function toAudioTime(audio, seconds) {
  const jumps = getJumps(audio), index = jumps.findLastIndex(([start]) => start <= seconds);
  const [start, audioTime] = jumps[index];
  return Math.min(audioTime + seconds - start, jumps[index + 1]?.[1] ?? Infinity);
}

function playRange(audio, start, end) {
  for (const other of document.querySelectorAll("audio")) if (other !== audio) other.pause();
  audio.currentTime = toAudioTime(audio, start);
  audio.ontimeupdate = () => {
    if (audio.currentTime < toAudioTime(audio, end)) return;
    audio.pause();
    audio.ontimeupdate = null;
  };
  audio.play().catch(() => {});  // rejected when a later click pauses it first
}

function movePlayheads(audio) {
  const [start, audioTime] = getJumps(audio).findLast((jump) => jump[1] <= audio.currentTime);
  const seconds = start + audio.currentTime - audioTime;
  for (const playhead of audio.closest(".party").querySelectorAll(".playhead")) {
    const axis = playhead.parentNode.dataset;
    playhead.style.left = `${100 * Math.min((seconds - axis.start) / axis.seconds, 1)}%`;
    playhead.hidden = false;
  }
}
