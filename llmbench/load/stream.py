"""Moved to `llmbench.endpoints`."""

from llmbench.endpoints import ENDPOINTS, Reply, error_message

__all__ = ["Reply", "ReplyDecoder", "decode_reply", "error_message"]
ReplyDecoder, decode_reply = ENDPOINTS["chat"].decoder, ENDPOINTS["chat"].decode
