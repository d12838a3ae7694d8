"""Models behind a URL. docs/servers.md says what each kind of server can do."""
