"""Ids for the things that clients refer to, such as items, responses and calls."""

import secrets


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
