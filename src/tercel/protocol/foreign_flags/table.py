"""The form in which another server's flags are listed.

A flag is listed under its keyword name (`max_model_len`), or as it is typed if it has a single dash (`-ngl`).
"""

from dataclasses import dataclass

# Reason -> flag -> the value that means "off", which is accepted in silence. False marks a flag that takes no value.
Table = dict[str, dict[str, object]]


@dataclass(frozen=True, slots=True)
class ForeignFlag:
    refused: bool  # or else ignored with a warning
    reason: str
    off: object

    @property
    def takes_value(self) -> bool:
        return self.off is not False


def by_name(refused: Table, ignored: Table) -> dict[str, ForeignFlag]:
    return {
        name: ForeignFlag(table is refused, reason, off)
        for table in (refused, ignored)
        for reason, flags in table.items()
        for name, off in flags.items()
    }
