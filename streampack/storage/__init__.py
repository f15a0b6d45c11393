"""Files on any storage: URLs, file systems, HTTP, the disk cache and compression."""
