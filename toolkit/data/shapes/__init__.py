"""What a record is, told from its columns: a document, a prompt with its completion, or a conversation."""

from toolkit.data.shapes.kinds import Completion, Conversation, Document
from toolkit.data.shapes.recognise import recognise_all

__all__ = ["Completion", "Conversation", "Document", "recognise_all"]
