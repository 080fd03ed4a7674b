"""Saving decisions as the review page does."""

from tiwizi.decisions import RowDecision, save_decision


def save_row_decision(release, action, row, edited=None, **fields):
    """Save `action` for `row`, a record of a corpus or of an instruction release."""
    texts = [message["content"] for message in row["messages"]] if "messages" in row else [row["text"]]
    save_decision(release, RowDecision(action=action, row=row["id"], texts=texts, edited=edited, **fields))
