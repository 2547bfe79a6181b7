"""Object stores on loopback. Each has `port`, `close()`, and `sources(url)`: for each way of
signing in, the JSON of a mount's source. MinIO and Azurite are real; the other two are mocks."""
