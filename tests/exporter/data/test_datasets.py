"""Dataset layouts and manifest formats."""

import numpy as np
import pytest

from snap_agent import ConfigError
from snap_exporter.data.datasets import read_datasets
from snap_exporter.evaluation.detection import EvaluationRun, compute_metrics, write_results


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())


def read_clip_rows(location, purpose="train"):
    clips = read_datasets([location], purpose)
    return [
        (clip.path.stem, clip.is_synthetic, clip.get_tag("speaker"), clip.get_tag("generator"))
        for clip in clips
    ]


@pytest.mark.parametrize(
    "text",
    [
        "path\tlabel\tspeaker\nx/a.wav\tbonafide\tAnn\nx/b.wav\tspoof\t\n",
        '\ufeffPath;LABEL;Speaker\r\n;;\r\n"x\\a.wav";Real;Ann\r\nx\\b.wav;FAKE\r\n\r\n',
        "Our calls\n\nlabel, path, speaker,\nreal, x/a.wav , Ann,\nfake, x/b.wav,,\n",
        "file,speaker,label\nx/a.wav,Ann,bona-fide\nx/b.wav,,spoof\n",
    ],
)
def test_manifest_dialects_give_same_clips(tmp_path, text):
    write_files(tmp_path, {"meta.csv": text, "x/a.wav": "", "x/b.wav": ""})
    assert read_clip_rows(tmp_path / "meta.csv") == [("a", False, "Ann", ""), ("b", True, "", "")]
    assert read_clip_rows(tmp_path) == read_clip_rows(
        tmp_path / "meta.csv"
    )  # as In-the-Wild is laid out


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("\na.wav,1", "line 4: label is '1'"),
        ("b.wav,real", "line 3: no file 'b.wav'"),
        ("a.wav,real,more", "line 3: has more cells"),
        ("a.wav,fake", "conflicting labels"),
    ],
)
def test_invalid_row_error_has_line_number(tmp_path, rows, expected_message):
    write_files(tmp_path, {"m.csv": f"path,label\na.wav,real\n{rows}\n", "a.wav": ""})
    with pytest.raises(ConfigError, match=expected_message):
        read_clip_rows(tmp_path / "m.csv")


def test_real_and_fake_directories(tmp_path):
    write_files(
        tmp_path, dict.fromkeys(["REAL/ann/a.wav", "fake/piper/b.mp3", "fake/notes.txt"], "")
    )
    assert read_clip_rows(tmp_path) == [("a", False, "ann", ""), ("b", True, "", "piper")]


def test_asvspoof_2019(tmp_path):
    protocols = "LA/ASVspoof2019_LA_cm_protocols/ASVspoof2019.LA.cm"
    files = {
        f"{protocols}.train.trn.txt": "LA_1 LA_T_1 - - bonafide\nLA_1 LA_T_2 - A01 spoof\n",
        f"{protocols}.eval.trl.txt": "LA_2 LA_E_1 - A11 spoof\n",
        "LA/ASVspoof2019_LA_train/flac/LA_T_1.flac": "",
        "LA/ASVspoof2019_LA_eval/flac/LA_E_1.flac": "",
    }
    write_files(tmp_path, files)
    assert read_clip_rows(tmp_path) == [
        ("LA_T_1", False, "LA_1", ""),
        ("LA_T_2", True, "LA_1", "A01"),
    ]
    evaluation = [("LA_E_1", True, "LA_2", "A11")]
    assert read_clip_rows(tmp_path / "LA", "eval") == evaluation
    assert read_clip_rows(tmp_path / "LA/ASVspoof2019_LA_eval") == evaluation
    assert read_clip_rows(tmp_path / f"{protocols}.eval.trl.txt") == evaluation


def test_asvspoof_2021_scores_every_row_and_counts_the_published_ones(tmp_path):
    keys = "LA_9 DF_E_1 nocodec asvspoof A07 spoof notrim eval unknown - - - -\n"
    keys += "TEF2 DF_E_2 low_m4a vcc2020 Task1-team20 spoof notrim eval unknown Task1 team20 FF E\n"
    keys += "LA_9 DF_E_3 nocodec asvspoof - bonafide notrim progress bonafide - - - -\n"
    audio = {f"ASVspoof2021_DF_eval/flac/DF_E_{n}.flac": "" for n in (1, 2, 3)}
    write_files(tmp_path, {"keys/DF/CM/trial_metadata.txt": keys, **audio})
    clips = read_datasets([tmp_path / "ASVspoof2021_DF_eval"], "eval")
    assert [clip.get_tag("generator") for clip in clips] == ["A07", "Task1-team20", ""]
    run = EvaluationRun("df", clips, np.array([1.0, 2, 3]), np.ones(3, bool))
    write_results([run], {"df": (metrics := compute_metrics(run))}, tmp_path / "out")
    assert (metrics["genuine"], metrics["synthetic"]) == (0, 2)
    assert len((tmp_path / "out/scores-df.txt").read_text().splitlines()) == 3


def test_asvspoof_5(tmp_path):
    row = "T_48 T_0001 F - - - AC3 A05 spoof -\n"
    write_files(
        tmp_path, {"ASVspoof5_protocols/ASVspoof5.train.tsv": row, "flac_T/T_0001.flac": ""}
    )
    assert read_clip_rows(tmp_path) == [("T_0001", True, "T_48", "A05")]


def test_unclosed_quote_is_rejected_and_multiline_cell_is_accepted(tmp_path):
    rows = 'path,label,speaker\na.wav,real,"Ann\nb.wav,fake,Bob\n'
    write_files(tmp_path, {"a.wav": "", "b.wav": "", "m.csv": rows})
    with pytest.raises(ConfigError, match="quote"):
        read_clip_rows(tmp_path / "m.csv")
    write_files(tmp_path, {"m.csv": rows.replace("Ann", 'Ann\nLee"')})
    assert [row[2] for row in read_clip_rows(tmp_path / "m.csv")] == ["Ann\nLee", "Bob"]
