import json, os

TRIAL = dict(BEFORE=2, AHEAD=0, LATE=0, EVICT=1, BULK=0, SPARE=True, HEAD=3 * 192 * 128, FEWEST=128, EARLY=0, PRE=2)
SAVED = json.load(open("/tmp/trial.json")) if os.path.exists("/tmp/trial.json") else {}
TRIAL |= SAVED.get("trial", {})
