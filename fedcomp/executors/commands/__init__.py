"""What each command of a plan does. Importing this registers them all."""

from fedcomp.executors.commands import circuits, clear, sums
from fedcomp.executors.commands.registry import Frame, command_for

__all__ = ["Frame", "circuits", "clear", "command_for", "sums"]
