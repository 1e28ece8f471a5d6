"""Stop strings, in a text that comes bit by bit."""

import re

_SURROGATES = range(0xD800, 0xE000)


class StopStrings:
    """A hidden token adds no text. One that a stop string spells is matched as a lone surrogate, which no
    text has."""

    def __init__(self, strings: list[str], special: dict[int, str]) -> None:
        whole = "\0".join(strings)
        spelt = (
            sorted(
                (token for token, text in special.items() if text in whole),
                key=lambda token: -len(special[token]),
            )
            if strings
            else []
        )
        self.marks = dict(zip(spelt, map(chr, _SURROGATES), strict=False))
        self.strings = {string: string for string in strings}  # as they were given, by how they are matched
        for given in strings:
            string = given
            for token, mark in self.marks.items():
                string = string.replace(special[token], mark)
            self.strings[string] = given

    def without_marks(self, text: str) -> str:
        return re.sub("[\ud800-\udfff]", "", text) if self.marks else text


class Stops:
    """Holds back any text that may yet turn out to begin a stop string."""

    def __init__(self, stop: StopStrings) -> None:
        self._stop = stop
        self._held = ""
        self.found: str | None = None

    def release(self, more: str, token: int | None = None) -> str:
        """With no token, the text has ended."""
        strings = self._stop.strings
        if not strings:
            return more
        text = self._held + more + ("" if token is None else self._stop.marks.get(token, ""))
        places = {place: given for string, given in strings.items() if (place := text.find(string)) >= 0}
        beginnings = (at for at in range(len(text)) if any(each.startswith(text[at:]) for each in strings))
        end = min(places) if places else len(text) if token is None else next(beginnings, len(text))
        self.found, self._held = places.get(end), text[end:]
        return self._stop.without_marks(text[:end])
