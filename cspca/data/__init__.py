"""From files on disk to prepared studies."""
