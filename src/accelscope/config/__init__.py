"""Settings: what there is (`schema`), how each is spelled (`values`) and where (`load`)."""
