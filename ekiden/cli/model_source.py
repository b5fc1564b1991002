"""Opens MODEL at the revision and with the chat template that the flags name."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ekiden.core.access import Access
    from ekiden.core.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    model: str
    revision: str | None
    chat_template: str | None

    def open(self, redis: str, access: "Access") -> "Checkpoint":
        """Open a service's checkpoint. With a Redis, it has the commit that the other services there have."""
        from ekiden.core.checkpoint import Checkpoint, is_on_hub
        from ekiden.core.membership import open_membership
        from ekiden.core.revision_pin import RevisionPin
        from ekiden.core.template_file import read_chat_template

        template = read_chat_template(self.chat_template) if self.chat_template else None
        revision = self.revision
        if redis:
            open_membership(redis, access)  # Refuses a bad URL.
            if is_on_hub(self.model):
                pin = RevisionPin(redis, access, self.model, self.revision)
                revision = pin.hold(lambda: Checkpoint(self.model, revision=self.revision).commit)
        checkpoint = Checkpoint(self.model, revision=revision, chat_template=template)
        if checkpoint.commit:
            log.info("%s is at commit %s", self.model, checkpoint.commit)
        return checkpoint
