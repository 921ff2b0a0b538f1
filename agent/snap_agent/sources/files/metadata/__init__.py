"""--metadata: a recorder's CSV export, joined to streams by file name."""
