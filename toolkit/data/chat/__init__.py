"""Conversations as the tokens that a chat template gives, with the assistant's turns marked for training."""

from toolkit.data.chat.encoder import ChatEncoder
from toolkit.data.chat.stops import stop_token_ids

__all__ = ["ChatEncoder", "stop_token_ids"]
