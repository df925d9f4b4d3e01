"""The local web page of `gazekit record` and `gazekit live`."""
