"""The parts of tools/build_docs.py: read the pages, check them, run the lessons, publish."""
