"""These tests need real batch systems, so they are collected only under ``tests/batch/run``."""

import os

collect_ignore_glob = [] if "PILOTAGE_TEST_RIGS" in os.environ else ["*"]
collect_ignore = [] if "CONDOR_TEST_USER" in os.environ else ["condor"]
