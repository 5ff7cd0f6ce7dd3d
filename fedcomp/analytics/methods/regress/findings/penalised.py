"""What it adds to a regression."""

import attrs


@attrs.frozen(kw_only=True, slots=False)
class PenalisedFigures:
    pass
