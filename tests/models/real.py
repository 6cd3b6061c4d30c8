"""The switch for the tests that download and run published weights."""

import os

import pytest


def is_real(name):
    return name in os.environ.get("GATEWAY_TEST_REAL", "").split(",")


def needs_real(name):
    return pytest.mark.skipif(not is_real(name), reason=f"needs GATEWAY_TEST_REAL={name}")
