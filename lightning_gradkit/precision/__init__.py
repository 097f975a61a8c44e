"""The precision plugin, its loss scaler and its master weights."""
