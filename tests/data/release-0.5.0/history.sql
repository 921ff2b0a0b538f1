BEGIN TRANSACTION;
CREATE TABLE alerts (id INTEGER PRIMARY KEY, time REAL, judge INTEGER, json TEXT);
INSERT INTO "alerts" VALUES(1,1483228800.0,1,'{"event": "alert", "time": "2027-01-08T01:48:58.444Z", "input": "calls/synthetic.wav", "stream": "3", "start_s": 0.32, "end_s": 2.32, "p_synthetic": 0.9999977380195886}');
CREATE TABLE judges (
    id INTEGER PRIMARY KEY, settings TEXT UNIQUE, ready TEXT, contract TEXT);
INSERT INTO "judges" VALUES(1,'["MODEL_SHA256", 0.9, [[], 0.0, Infinity], null, []]','{"schema":1,"model":"loud","provider":"cpu","threshold":0.9,"model_sha256":"MODEL_SHA256","version":"0.5.0"}','{"format_version":5,"name":"loud","sample_rate":16000,"logit_of":"synthetic","block_samples":32000,"window_blocks":1,"pooled_width":1,"threshold":0.9,"policy":{"memory":0.0,"opening_logit":0.0,"gain":1.0,"offset":0.0,"clear_margin":2.0,"long_call_margin":0.0,"min_blocks":1,"review_margin":2.0},"error_rates":{},"trade_off":null,"tracing":null,"has_exits":false,"provenance":{}}');
CREATE TABLE recordings (
    time REAL, judge INTEGER, sha256 TEXT, file_id TEXT, json TEXT, UNIQUE (judge, sha256));
INSERT INTO "recordings" VALUES(1483228800.0,1,'fe2c7b0ab1f98b8e0755ae31f2c32e1d1f6332e2dcba7eaea943e103d63d0291','65024:2188118','{"input": "calls/deleted.wav", "sha256": "fe2c7b0ab1f98b8e0755ae31f2c32e1d1f6332e2dcba7eaea943e103d63d0291", "read_as": "", "errors": [], "growth": {"file_id": "65024:2188118", "size": 120044, "body_sha256": "cdb8309c33a551417de7e732468989dfbe839af0a76c3fdf87a5b01ab2b36c3a", "heard_s": 3.75, "earlier_sha256": null}}');
INSERT INTO "recordings" VALUES(1483228800.0,1,'GENUINE_SHA256','65024:2188022','{"input": "calls/genuine.wav", "sha256": "GENUINE_SHA256", "read_as": "", "errors": [], "growth": {"file_id": "65024:2188022", "size": 160044, "body_sha256": "a00023581c34ea63aaee0a0a07b5d62fbf2f685df6cecf09bda227b556790ee2", "heard_s": 5.0, "earlier_sha256": null}}');
INSERT INTO "recordings" VALUES(1483228800.0,1,'SYNTHETIC_SHA256','65024:2188003','{"input": "calls/synthetic.wav", "sha256": "SYNTHETIC_SHA256", "read_as": "", "errors": [], "growth": {"file_id": "65024:2188003", "size": 160044, "body_sha256": "bb1b4c2d601ed286a13801851e93130c2c74d9d2694027f9683056dbae91e652", "heard_s": 5.0, "earlier_sha256": null}}');
CREATE TABLE summaries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, judge INTEGER, sha256 TEXT, party TEXT,
    verdict TEXT, review INTEGER, json TEXT, UNIQUE (judge, sha256, party));
INSERT INTO "summaries" VALUES(1,1483228800.0,1,'fe2c7b0ab1f98b8e0755ae31f2c32e1d1f6332e2dcba7eaea943e103d63d0291','[null, null, null, null, null, null]','not_detected',0,'{"event": "summary", "time": "2027-01-08T01:48:58.318Z", "input": "calls/deleted.wav", "stream": "1", "verdict": "not_detected", "p_synthetic": 0.01368123912878451, "audio_s": 3.75, "speech_s": 3.456, "alerts": 0, "scored_s": 3.456, "spans": [], "review": false, "first_alert_s": null, "sha256": "fe2c7b0ab1f98b8e0755ae31f2c32e1d1f6332e2dcba7eaea943e103d63d0291"}');
INSERT INTO "summaries" VALUES(2,1483228800.0,1,'GENUINE_SHA256','[null, null, null, null, null, null]','not_detected',0,'{"event": "summary", "time": "2027-01-08T01:48:58.400Z", "input": "calls/genuine.wav", "stream": "2", "verdict": "not_detected", "p_synthetic": 0.01368123912878451, "audio_s": 5.0, "speech_s": 4.704, "alerts": 0, "scored_s": 4.704, "spans": [], "review": false, "first_alert_s": null, "sha256": "GENUINE_SHA256"}');
INSERT INTO "summaries" VALUES(4,1483228800.0,1,'SYNTHETIC_SHA256','[null, null, null, null, null, null]','synthetic',0,'{"event": "summary", "time": "2027-01-08T01:48:58.545Z", "input": "calls/synthetic.wav", "stream": "3", "verdict": "synthetic", "p_synthetic": 0.9999977380195886, "audio_s": 5.0, "speech_s": 4.672, "alerts": 1, "scored_s": 4.672, "spans": [[0.32, 4.992]], "review": false, "first_alert_s": 2.32, "sha256": "SYNTHETIC_SHA256"}');
CREATE INDEX summaries_by_time ON summaries (time);
CREATE INDEX alerts_by_time ON alerts (time);
CREATE INDEX recordings_by_file ON recordings (file_id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('summaries',4);
COMMIT;
PRAGMA application_id = 1397637456;
PRAGMA user_version = 1;
