// The server renders all markup, so no text from a call is ever parsed as HTML here.
const SEEK_STEP_S = 5, NOTE_DELAY_MS = 400, SEARCH_DELAY_MS = 120;
const findElement = (selector) => document.querySelector(selector);
const regionStates = new Map();
let isPointerDown = false, awaitedCheckId = null, lastWrite = Promise.resolve();

function showFailure(message) {
  Object.assign(findElement("#failure"), { textContent: message, hidden: !message });
  if (message) window.scrollTo(0, 0);
}

async function sendRequest(url, options = {}) {
  const response = await fetch(url, options).catch(() => null);
  const isOffline = !response || response.status === 403;
  findElement("#offline").hidden = !isOffline;
  if (!response?.ok) throw new Error(isOffline ? "" : await response.text());
  return response;
}

// A region with data-interval is replaced by the element with its id in data-source, or in this page.
async function refreshRegion(region) {
  const state = regionStates.get(region), requestNumber = ++state.requestCount;
  const page = await (await sendRequest(region.dataset.source ?? location.href)).text();
  const source = new DOMParser().parseFromString(page, "text/html").getElementById(region.id);
  if (requestNumber < state.appliedNumber || isPointerDown || source.innerHTML === state.markup) return;
  Object.assign(state, { appliedNumber: requestNumber, markup: source.innerHTML });
  const focusedId = region.contains(document.activeElement) && document.activeElement.id;
  region.replaceChildren(...source.childNodes);
  if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
  openAwaitedResult();
}

function refreshRegions() {
  return Promise.allSettled([...regionStates.keys()].map(refreshRegion));
}

async function pollRegion(region) {
  if (!document.hidden) await refreshRegion(region).catch((error) => error.message && showFailure(error.message));
  setTimeout(pollRegion, region.dataset.interval, region);
}

async function runAction(button, action) {
  if (button.ariaBusy) return;
  button.ariaBusy = "true";
  showFailure("");
  await action(button).catch((error) => showFailure(error.message));
  await refreshRegions();
  button.ariaBusy = null;
}

async function sendCommand({ dataset }) {
  if (dataset.confirm && !confirm(dataset.confirm)) return;
  await sendRequest(dataset.url, { method: dataset.method });
  if (dataset.next) location.href = dataset.next;
}

async function downloadFile(button) {
  await flushNote();
  const url = URL.createObjectURL(await (await sendRequest(button.dataset.download)).blob());
  Object.assign(document.createElement("a"), { href: url, download: button.dataset.name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

// Writes are sent in order. With keepalive, one that has been sent outlives the page.
function saveField(name, value, confirmation) {
  const status = findElement("#saved"), url = `${findElement("#review").dataset.call}/${name}`;
  status.value = "Saving…";
  const write = lastWrite.then(() => sendRequest(url, { method: "PUT", body: value, keepalive: true }));
  lastWrite = write.then(() => { status.value = confirmation; }, (error) => {
    status.value = "Not saved";
    showFailure(error.message);
  });
  return write;
}

async function saveLabel({ dataset: { label } }) {
  await saveField("label", label, label ? "Saved" : "Label removed");
  for (const button of document.querySelectorAll("[aria-pressed]")) button.ariaPressed = button.dataset.label === label;
  findElement("#unlabel").hidden = !label;
}

let noteTimer = null, searchTimer = null;

function flushNote() {
  if (noteTimer) saveField("note", findElement("#note").value, "Note saved").catch(() => {});
  clearTimeout(noteTimer);
  noteTimer = null;
  return lastWrite;
}

async function applyFilters() {
  const results = findElement("#results");
  const entries = [...new FormData(findElement("#filters"))].filter(([, value]) => value);
  history.replaceState(null, "", `calls?${new URLSearchParams(entries)}`);
  results.ariaBusy = "true";
  await refreshRegion(results).catch((error) => showFailure(error.message));
  results.ariaBusy = null;
}

async function uploadFiles(files) {
  const limits = findElement("#files").dataset, status = findElement("#uploading"), failures = [];
  for (const file of files) {
    Object.assign(status, { textContent: `Reading ${file.name}…`, hidden: false });
    const query = new URLSearchParams({ name: file.name, keep: findElement("#keep").checked });
    try {
      if (file.size > limits.maxBytes) throw new Error(limits.sizeMessage);
      const response = await sendRequest(`check?${query}`, { method: "POST", body: file });
      awaitedCheckId = files.length === 1 ? await response.text() : null;
    } catch (error) {
      failures.push(`${file.name}: ${error.message || "It could not be read. Add files, not directories."}`);
    }
  }
  status.hidden = true;
  showFailure(failures.join(" "));
  await refreshRegions();
  openAwaitedResult();
}

// A single upload with a single result opens when it is done.
function openAwaitedResult() {
  const check = findElement(`#check-${awaitedCheckId}[data-state=done]`);
  const links = check?.querySelectorAll("a.result");
  if (links?.length === 1 && !check.querySelector(".notice")) links[0].click();
  if (check) awaitedCheckId = null;
}

function moveRowFocus(step) {
  const links = [...document.querySelectorAll(".row-link")];
  links[Math.max(links.indexOf(document.activeElement) + step, 0)]?.focus();
}

function playNextSpan(audio) {
  const spans = [...audio.closest(".party").querySelectorAll("button.span")];
  const isAhead = (span) => toAudioTime(audio, Number(span.dataset.start)) > audio.currentTime;
  ((audio.played.length && spans.find(isAhead)) || spans[0])?.click();
}

// Returns a falsy value if `key` has no action on this page.
function findKeyAction(key, focused) {
  const target = findElement(`[data-key="${CSS.escape(key)}"]`), audio = findElement("audio");
  if (target) return () => target.matches("input, textarea") ? target.focus() : target.click();
  if (!audio) return { j: () => moveRowFocus(1), k: () => moveRowFocus(-1) }[key];
  if (focused.matches("audio") && key !== "a") return null;  // its own controls take these keys
  return {
    " ": !focused.matches("button") && (() => audio.paused ? audio.play().catch(() => {}) : audio.pause()),
    a: () => playNextSpan(audio),
    arrowleft: () => { audio.currentTime -= SEEK_STEP_S; },
    arrowright: () => { audio.currentTime += SEEK_STEP_S; },
  }[key];
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || !event.key) return;
  if (event.target.matches("input:not([type=checkbox], [type=file]), textarea, select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const action = findKeyAction(event.key.toLowerCase(), event.target);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || !findElement("#review") || event.key.startsWith("Arrow")) action();
});

document.addEventListener("click", async (event) => {
  const button = event.target.closest("button"), link = event.target.closest("a[data-key]");
  if (button && event.detail) button.blur();  // or Space would press it again, instead of playing
  if (button?.dataset.method) runAction(button, sendCommand);
  if (button?.dataset.download) runAction(button, downloadFile);
  if (button?.matches("[data-label]")) runAction(button, saveLabel);
  if (link && findElement("#review")) {  // the next call depends on the label being stored
    event.preventDefault();
    await flushNote();
    if (findElement("#saved").value !== "Not saved" || confirm("Your change was not saved. Leave anyway?")) location.href = link.href;
  }
  if (!event.target.closest("a") && getSelection().isCollapsed) event.target.closest(".calls tbody tr")?.querySelector("a").click();
});

document.addEventListener("input", (event) => {
  if (event.target.id === "note") {
    clearTimeout(noteTimer);
    noteTimer = setTimeout(flushNote, NOTE_DELAY_MS);
  } else if (event.target.closest("#filters")) {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(applyFilters, SEARCH_DELAY_MS);
  }
});
document.addEventListener("submit", (event) => {
  event.preventDefault();
  applyFilters().then(() => moveRowFocus(1));
});
document.addEventListener("focusout", flushNote);
window.addEventListener("pagehide", flushNote);
for (const name of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
  document.addEventListener(name, () => { isPointerDown = name === "pointerdown"; });
}
document.addEventListener("error", (event) => {
  if (event.target.matches?.("audio")) showFailure("The audio could not be played. Reload the page, or download it below.");
}, true);

if (findElement("#files")) {
  findElement("#files").addEventListener("change", ({ target }) => {
    uploadFiles([...target.files]);
    target.value = "";
  });
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      event.preventDefault();
      document.body.classList.toggle("dragging", name === "dragover");
      if (name === "drop") uploadFiles([...event.dataTransfer.files]);
    });
  }
}
for (const region of document.querySelectorAll("[data-interval]")) {
  regionStates.set(region, { requestCount: 0, appliedNumber: 0, markup: region.innerHTML });
  setTimeout(pollRegion, region.dataset.source ? 0 : region.dataset.interval, region);
}
