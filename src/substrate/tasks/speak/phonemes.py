"""From a text to the sentences that a voice takes: the ids of their phonemes."""

import re
import unicodedata
from collections.abc import Iterator

from substrate.models.voices import END, PAD, START, VoiceConfig
from substrate.tasks.speak.espeak import Espeak

# About 18 seconds. A step's time and memory grow with its sentence, and no sound comes until it has ended.
MAX_SENTENCE_PHONEMES = 300
_PAUSES = ",", ":", ";"
_LANGUAGE_SWITCH = re.compile(r"\(.+?\)")  # which espeak-ng puts around a foreign word


class Phonemizer:
    def __init__(self, config: VoiceConfig) -> None:
        self._espeak, self._ids = Espeak(config.espeak.voice), config.phoneme_id_map
        clusters = sorted(filter(None, map("".join, config.vowel_clusters or ())), key=len, reverse=True)
        self._phoneme = re.compile("|".join([*map(re.escape, clusters), "."]))

    def sentences(self, text: str) -> list[list[str]]:
        """It blocks. Phonemes that the voice lacks are left out, and so is a sentence of punctuation alone."""
        parts = (part for sentence in self._transcribed(text) for part in _cut(sentence))
        known = ([each for each in self._phoneme.findall(part) if each in self._ids] for part in parts)
        return [phonemes for phonemes in known if any(map(str.isalpha, phonemes))]

    def ids(self, phonemes: list[str]) -> list[int]:
        """Voices are trained with a pad between any two."""
        padded = (each for phoneme in (START, *phonemes) for each in (phoneme, PAD))
        return [id for each in (*padded, END) for id in self._ids[each]]

    def _transcribed(self, text: str) -> Iterator[str]:
        sentence = ""
        for phonemes, punctuation, ends_sentence in self._espeak.clauses(text):
            sentence += unicodedata.normalize("NFD", _LANGUAGE_SWITCH.sub("", phonemes))
            sentence += punctuation + " " * (punctuation in _PAUSES)
            if ends_sentence:
                yield sentence
                sentence = ""
        yield sentence


def _cut(sentence: str) -> Iterator[str]:
    """After a clause if it can, or else after a word. No part is less than a quarter of the longest."""
    least = MAX_SENTENCE_PHONEMES // 4
    while len(sentence) > MAX_SENTENCE_PHONEMES:
        most = min(MAX_SENTENCE_PHONEMES, len(sentence) - least)
        end = max(sentence.rfind(pause, least, most) for pause in _PAUSES) + 1
        end = end or sentence.rfind(" ", least, most) + 1 or most
        yield sentence[:end].rstrip()
        sentence = sentence[end:].lstrip()
    yield sentence
