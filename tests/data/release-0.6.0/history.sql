PRAGMA application_id = 1397637456;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE alerts (id INTEGER PRIMARY KEY, time REAL, judge INTEGER, json TEXT);
INSERT INTO "alerts" VALUES(1,1.79938315390130329127e+09,1,'{"event": "alert", "time": "2027-01-08T04:39:13.901Z", "input": "calls/stereo.wav", "stream": "3.1", "channel": 1, "caller": "+15550100", "metadata": {"queue": "Z\u00fcrich"}, "event_id": "e7fa6b0d-7bb9-50b3-bbbf-41f81f7a1f5f", "host": "host", "user": "user", "model": "loud", "threshold": 0.9, "start_s": 0.032, "end_s": 2.48, "p_synthetic": 0.9999977380195886, "speaker": 0}');
CREATE TABLE judges (id INTEGER PRIMARY KEY, settings TEXT UNIQUE, ready TEXT, contract TEXT);
INSERT INTO "judges" VALUES(1,'["f8270744f3d9f51612e9eed3ce805e913843c6d7c3ca21ab42632c777b37cd46", 0.9, [[], 0.0, Infinity], null, []]','{"schema":1,"model":"loud","provider":"cpu","threshold":0.9,"model_sha256":"f8270744f3d9f51612e9eed3ce805e913843c6d7c3ca21ab42632c777b37cd46","version":"0.5.0"}','{"format_version":5,"name":"loud","sample_rate":16000,"logit_of":"synthetic","block_samples":32000,"window_blocks":1,"pooled_width":1,"threshold":0.9,"policy":{"memory":0.0,"opening_logit":0.0,"gain":1.0,"offset":0.0,"clear_margin":2.0,"long_call_margin":0.0,"min_blocks":1,"review_margin":2.0,"long_term_offset":null},"error_rates":{},"trade_off":null,"tracing":null,"has_exits":false,"speakers":null,"provenance":{}}');
CREATE TABLE recordings (
    time REAL, judge INTEGER, sha256 TEXT, file_id TEXT, json TEXT, UNIQUE (judge, sha256));
CREATE TABLE scans (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, judge INTEGER, sha256 TEXT, file_id TEXT,
    path BLOB, json TEXT);
INSERT INTO "scans" VALUES(1,1.79938315367818045618e+09,1,'4635418aadfb0c1fa467f1b0fa2b2680434bcc04a68c9b6a7e22fd825dda700f',NULL,X'2F63616C6C732F636C6F73652E776176','{"sha256": "4635418aadfb0c1fa467f1b0fa2b2680434bcc04a68c9b6a7e22fd825dda700f", "size": 128044, "read_as": "", "summary_ids": [1], "errors": [], "alerts": [], "checkpoint": {"0": [4, 2939515423]}}');
INSERT INTO "scans" VALUES(2,1.79938315373206520085e+09,1,'2573fb4e97f200e32075273f6665e99103a416f1d986b9c9cb6d6aeca7a443f0',NULL,X'2F63616C6C732F67656E75696E652E776176','{"sha256": "2573fb4e97f200e32075273f6665e99103a416f1d986b9c9cb6d6aeca7a443f0", "size": 160044, "read_as": "", "summary_ids": [2], "errors": [], "alerts": [], "checkpoint": {"0": [5, 1664989881]}}');
INSERT INTO "scans" VALUES(3,1.79938315420003294947e+09,1,'18038fd2d3b21390f810d6b215b514eaf32c3c186b7ce1c3912053a3d67c3cdd',NULL,X'2F63616C6C732F73746572656F2E776176','{"sha256": "18038fd2d3b21390f810d6b215b514eaf32c3c186b7ce1c3912053a3d67c3cdd", "size": 320044, "read_as": "", "summary_ids": [4, 5], "errors": [], "alerts": [{"key": "Alert 0 [null, 1, null, null, null, null]", "start_s": 0.032, "end_s": 2.48, "checkpoint": {"0": [2, 3694580817]}}], "checkpoint": {"0": [5, 1329636926]}}');
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
INSERT INTO "settings" VALUES('retention_days',365);
INSERT INTO "settings" VALUES('id_namespace','849510ea-080e-4676-a807-ac02c7e4135a');
CREATE TABLE summaries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, judge INTEGER, sha256 TEXT, party TEXT,
    verdict TEXT, review INTEGER, json TEXT, UNIQUE (judge, sha256, party));
INSERT INTO "summaries" VALUES(1,1.79938315367744207382e+09,1,'4635418aadfb0c1fa467f1b0fa2b2680434bcc04a68c9b6a7e22fd825dda700f','[null, null, null, null, null, null]','not_detected',1,'{"event": "summary", "time": "2027-01-08T04:39:13.677Z", "input": "calls/close.wav", "stream": "1", "event_id": "021023d8-c6ef-412a-a9c8-84137d999d8a", "host": "host", "user": "user", "model": "loud", "threshold": 0.9, "verdict": "not_detected", "p_synthetic": 0.7310105749620547, "audio_s": 4.0, "speech_s": 3.68, "alerts": 0, "scored_s": 3.68, "spans": [], "review": true, "first_alert_s": null, "sha256": "4635418aadfb0c1fa467f1b0fa2b2680434bcc04a68c9b6a7e22fd825dda700f", "speakers": [{"speaker": 0, "verdict": "not_detected", "p_synthetic": 0.7310105749620547, "speech_s": 3.68, "spans": [[0.32, 4.0]]}], "review_span": [2.0, 4.0]}');
INSERT INTO "summaries" VALUES(2,1.79938315373147201536e+09,1,'2573fb4e97f200e32075273f6665e99103a416f1d986b9c9cb6d6aeca7a443f0','[null, null, null, null, null, null]','not_detected',0,'{"event": "summary", "time": "2027-01-08T04:39:13.731Z", "input": "calls/genuine.wav", "stream": "2", "event_id": "1bc8c70b-dcae-40ca-9588-282400298456", "host": "host", "user": "user", "model": "loud", "threshold": 0.9, "verdict": "not_detected", "p_synthetic": 0.01368123912878451, "audio_s": 5.0, "speech_s": 4.704, "alerts": 0, "scored_s": 4.704, "spans": [], "review": false, "first_alert_s": null, "sha256": "2573fb4e97f200e32075273f6665e99103a416f1d986b9c9cb6d6aeca7a443f0", "speakers": [{"speaker": 0, "verdict": "not_detected", "p_synthetic": 0.01368123912878451, "speech_s": 4.704, "spans": [[0.288, 4.992]]}]}');
INSERT INTO "summaries" VALUES(4,1.79938315398184084893e+09,1,'18038fd2d3b21390f810d6b215b514eaf32c3c186b7ce1c3912053a3d67c3cdd','[null, 0, null, null, null, null]','not_detected',0,'{"event": "summary", "time": "2027-01-08T04:39:13.982Z", "input": "calls/stereo.wav", "stream": "3.0", "channel": 0, "caller": "+15550100", "metadata": {"queue": "Z\u00fcrich"}, "event_id": "690af59e-cfa1-4c3e-9ebf-11d26e26f0dd", "host": "host", "user": "user", "model": "loud", "threshold": 0.9, "verdict": "not_detected", "p_synthetic": 0.01368123912878451, "audio_s": 5.0, "speech_s": 4.704, "alerts": 0, "scored_s": 4.704, "spans": [], "review": false, "first_alert_s": null, "sha256": "18038fd2d3b21390f810d6b215b514eaf32c3c186b7ce1c3912053a3d67c3cdd", "speakers": [{"speaker": 0, "verdict": "not_detected", "p_synthetic": 0.01368123912878451, "speech_s": 4.704, "spans": [[0.288, 4.992]]}]}');
INSERT INTO "summaries" VALUES(5,1.79938315404192662239e+09,1,'18038fd2d3b21390f810d6b215b514eaf32c3c186b7ce1c3912053a3d67c3cdd','[null, 1, null, null, null, null]','synthetic',0,'{"event": "summary", "time": "2027-01-08T04:39:14.042Z", "input": "calls/stereo.wav", "stream": "3.1", "channel": 1, "caller": "+15550100", "metadata": {"queue": "Z\u00fcrich"}, "event_id": "4ae53e92-31f7-4ec5-9918-59b10dc3cad3", "host": "host", "user": "user", "model": "loud", "threshold": 0.9, "verdict": "synthetic", "p_synthetic": 0.9999977380195886, "audio_s": 5.0, "speech_s": 4.256, "alerts": 1, "scored_s": 4.0, "spans": [[0.032, 4.48]], "review": false, "first_alert_s": 2.48, "sha256": "18038fd2d3b21390f810d6b215b514eaf32c3c186b7ce1c3912053a3d67c3cdd", "speakers": [{"speaker": 0, "verdict": "synthetic", "p_synthetic": 0.9999977380195886, "speech_s": 4.0, "spans": [[0.032, 4.48]]}]}');
CREATE INDEX summaries_by_time ON summaries (time);
CREATE INDEX alerts_by_time ON alerts (time);
CREATE INDEX recordings_by_file ON recordings (file_id)
;
CREATE INDEX scans_by_sha256 ON scans (sha256);
CREATE INDEX scans_by_file_id ON scans (file_id);
CREATE INDEX scans_by_path ON scans (path);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('scans',3);
INSERT INTO "sqlite_sequence" VALUES('summaries',5);
COMMIT;
