"""The languages that Whisper knows, their names as OpenAI's API gives them, and which of them a window is in."""

from collections import Counter

_LISTED = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian, bn bengali,
bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh, da danish, de german, el greek, en english,
es spanish, et estonian, eu basque, fa persian, fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa,
haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian, id indonesian,
is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer, kn kannada, ko korean, la latin,
lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam,
mn mongolian, mr marathi, ms malay, mt maltese, my myanmar, ne nepali, nl dutch, nn nynorsk, no norwegian, oc occitan,
pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian, ru russian, sa sanskrit, sd sindhi, si sinhala,
sk slovak, sl slovenian, sn shona, so somali, sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil,
te telugu, tg tajik, th thai, tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek,
vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese
"""

NAMES = dict(entry.split(maxsplit=1) for entry in _LISTED.strip().split(","))

# Other codes and names for them. Whisper's own for Javanese is not the standard's.
_ALIASES = {
    "nb": "no",
    "iw": "he",
    "jv": "jw",
    "fil": "tl",
    "in": "id",
    "ji": "yi",
    "mo": "ro",
    "cmn": "zh",
    "bokmal": "no",
    "bokmål": "no",
    "filipino": "tl",
    "burmese": "my",
    "mandarin": "zh",
    "farsi": "fa",
    "flemish": "nl",
    "castilian": "es",
    "valencian": "ca",
    "moldavian": "ro",
    "moldovan": "ro",
    "haitian": "ht",
    "letzeburgesch": "lb",
    "panjabi": "pa",
    "pushto": "ps",
    "sinhalese": "si",
    "slovene": "sl",
    "bangla": "bn",
}
_CODES = {name: code for code, name in NAMES.items()} | _ALIASES

# With whisper-tiny, windows of English alone measured 0.93 and up, and those with German beside it 0.67 to 0.87.
_SURELY_ONE = 0.9
_MOST_VAIN_CUTS = 2  # after these, the doubt is taken to be about one language that has close relatives
_LEAST_TO_CHANGE, _ODDS_TO_CHANGE = 0.5, 4  # or a single word, or such a relative, would change the language
_SENTENCE_S, _LEAST_TO_CHANGE_ON_SENTENCE = 3, 0.4  # a new language shares its probability with its relatives


def code_of(language: str) -> str:
    """From a code, a locale such as en-US, or a name."""
    language = language.strip().lower().replace("_", "-").partition("-")[0]
    return _CODES.get(language, language)


class LanguageChoice:
    """Settles the language of each of a recording's windows, from the probabilities that Whisper gives."""

    def __init__(self) -> None:
        self._text_bytes = Counter[str]()
        self._mixed: str | None = None  # the likeliest language of the window that was just cut short
        self._vain_cuts = self._vain_suspicions = 0

    @property
    def prevailing(self) -> str | None:
        """The language of most of the words so far."""
        return max(self._text_bytes, key=self._text_bytes.__getitem__, default=None)

    @property
    def may_suspect(self) -> bool:
        """In noise every segment is written badly, and hearing them all again would not help."""
        return self._vain_suspicions < _MOST_VAIN_CUTS

    def suspect(self, language: str) -> None:
        """The next window is an utterance that was written badly in this language."""
        self._mixed = language
        self._vain_suspicions += 1  # until it proves right

    def note(self, language: str, text: str) -> None:
        self._text_bytes[language] += len(text.encode())

    def choose(self, chances: dict[str, float], can_cut: bool, speech_s: float = 0) -> str | None:
        """None if the window may hold two languages, so that its first words had better be heard alone."""
        best = max(chances, key=chances.__getitem__)
        mixed, self._mixed = self._mixed, None
        if can_cut and not mixed and chances[best] < _SURELY_ONE and self._vain_cuts < _MOST_VAIN_CUTS:
            self._mixed = best
            return None
        usual = mixed or self.prevailing or best
        least = _LEAST_TO_CHANGE_ON_SENTENCE if speech_s >= _SENTENCE_S else _LEAST_TO_CHANGE
        is_new = chances[best] >= max(least, _ODDS_TO_CHANGE * chances.get(usual, 0)) and best != usual
        self._vain_cuts = 0 if is_new else self._vain_cuts + bool(mixed)
        self._vain_suspicions = 0 if is_new else self._vain_suspicions
        return best if is_new else usual
