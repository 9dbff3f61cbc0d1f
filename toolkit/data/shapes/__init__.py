"""What a record is, told from its columns: a document, a prompt with its completion, or a conversation.

Read a file through `recognise_all`, which can tell one stray row from a file with the wrong columns.
"""

from toolkit.data.shapes.kinds import Completion, Conversation, Document
from toolkit.data.shapes.recognise import recognise, recognise_all

__all__ = ["Completion", "Conversation", "Document", "recognise", "recognise_all"]
