"""The bundled patches. They work with or without a journal. docs/patches.md has their reasons."""
