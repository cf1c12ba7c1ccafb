"""Other libraries' formats, each as a source of canonical episodes."""
