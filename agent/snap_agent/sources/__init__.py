"""Audio inputs. Each source runs on a thread and puts its items in the work queue."""
