"""Telephone calls: SIP to set them up, and RTP for their audio. Only this package imports the SIP library, aiosipua."""
