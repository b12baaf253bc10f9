"""A voice's phonemes, its files, and the pace of its sentences."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

from substrate.core.errors import SetupError
from substrate.core.shares import Allotments
from substrate.core.speaking import SpeakRequest, Spoken
from substrate.engine.scheduler.jobs import Demand, EncoderTask, Promise, Queue
from substrate.engine.scheduler.scheduler import Scheduler
from substrate.frontend.call import Call
from substrate.models.sources import file_of, pin
from substrate.models.voices import config_beside, read_config
from substrate.registry.blueprints.sources import Source
from substrate.tasks.speak.phonemes import Phonemizer
from tests.support.admin import ok, put
from tests.support.grids import computed_by, grid_of
from tests.support.servers import until
from tests.support.voices import PHONEMES, REAL_VOICE, make_voice, said_in

ROUTE = "/v1/audio/speech"
PIPER = """
import json, sys
from piper import PiperVoice
voice = PiperVoice.load(sys.argv[1])
print(json.dumps([[voice.phonemes_to_ids(x) for x in voice.phonemize(text)] for text in sys.argv[2:]]))
"""


def load(voice):
    blueprint = Source(str(voice)).read()
    return blueprint.load(blueprint.build(), 1)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"audio": {}}, "sample_rate"),
        ({"phoneme_type": "pinyin"}, "'pinyin', and only espeak"),
        ({"phoneme_id_map": {"a": [1]}}, "lacks '_'"),
        ({"speaker_id_map": {"ann": 3}}, "beyond its num_speakers"),
        ({"espeak": {"voice": "../../elsewhere"}}, "espeak.voice"),
        ({"espeak": {"voice": "nowhere"}}, "language 'nowhere'"),
    ],
)
def test_a_wrong_config_is_refused_by_name(tmp_path, config, words):
    with pytest.raises(SetupError, match=words):
        load(make_voice(tmp_path, **config))


def test_without_the_extra_the_load_says_what_to_install(tmp_path, monkeypatch):
    voice, find = make_voice(tmp_path), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "piper" else find(name))
    with pytest.raises(SetupError, match=r"pip install .*\[server,speech\]"):
        load(voice)


def test_the_config_is_part_of_the_version_and_another_json_file_makes_no_voice(tmp_path):
    voice = make_voice(tmp_path)
    before = Source(str(voice)).read().build().version
    assert Source(str(make_voice(tmp_path, inference={"length_scale": 2}))).read().build().version != before
    config_beside(voice).write_text('{"labels": ["good", "bad"]}')
    assert Source(str(voice)).read().kind == "infer"


def test_a_vowel_cluster_is_one_phoneme(tmp_path):
    ids = {phoneme: [id] for id, phoneme in enumerate([*PHONEMES, "oʊ"])}
    config = read_config(config_beside(make_voice(tmp_path, phoneme_id_map=ids, vowel_clusters=[["o", "ʊ"]])))
    assert Phonemizer(config).sentences("go") == [["ɡ", "ˈ", "oʊ"]]


class Device:
    """On a virtual clock. A sentence takes 200 ms, and so does each step of a job that never ends."""

    def __init__(self):
        self.scheduler, self.now_ms = Scheduler(Allotments()), 0.0
        self.voice, self.other = Queue(1, 1, foreign=True), Queue(1, 1, foreign=True)
        self.sentence, self.endless = (
            EncoderTask(self.voice, 1, 100),
            Demand(encoder_task=EncoderTask(self.other, 1, 1)),
        )
        for queue, demand in [(self.voice, Demand(encoder_task=self.sentence)), (self.other, self.endless)]:
            self.scheduler.admit(self.now_ms, queue, {"probe": (demand, None)})
            self.step(lambda _: None)

    def demand(self, due_ms=None):
        return Demand(encoder_task=self.sentence, each_output=self.sentence, due_ms=due_ms)

    def admit(self, job, pace_ms, budget_ms=2000):
        promise = Promise(self.now_ms, self.now_ms + budget_ms, 1, 0, pace_ms)
        return self.scheduler.admit(self.now_ms, self.voice, {job: (self.demand(), promise)}).refusal

    def step(self, next_demand):
        plan = self.scheduler.next_step(self.now_ms)
        ends_ms = self.now_ms + 200 - plan.spent_ms
        self.now_ms = min(ends_ms, self.scheduler.pause_at_ms)
        if self.now_ms < ends_ms:
            self.scheduler.paused(self.now_ms)
        else:
            self.scheduler.finished(self.now_ms, {job: next_demand(job) for job in plan.turns})


def test_each_sentence_is_made_by_its_own_time_and_other_work_has_the_rest():
    device, dues_ms, made_ms, others = Device(), [2400, 3000, 3300, 9000, 12_000], [], []
    device.scheduler.admit(device.now_ms, device.other, {"endless": (device.endless, None)})
    assert not device.admit("speech", pace_ms=1500)

    def next_demand(job):
        (made_ms if job == "speech" else others).append(device.now_ms)
        return device.endless if job == "endless" else device.demand([*dues_ms, 99_000][len(made_ms)])

    while len(made_ms) < len(dues_ms):
        device.step(next_demand)
    assert all(made <= due for made, due in zip(made_ms, dues_ms, strict=True))
    assert made_ms[-1] > 9000 and len(others) > 40


def test_voices_are_accepted_only_as_far_as_their_paces_fit():
    device = Device()
    refusals = [device.admit(number, pace_ms=1000, budget_ms=60_000) for number in range(6)]
    assert refusals[:2] == [None, None] and refusals[4:] == ["pace", "pace"]
    assert Device().admit("slower than its sound", pace_ms=150) == "pace"


@pytest.mark.full
def test_phoneme_ids_are_those_of_pipers_own_package():
    texts = [
        "Hello, world. Is the second belt running? No: it stopped at 9.45; call Dr. Müller!",
        'He paid $3.50... (maybe) and said "go" — twice\n\nA new paragraph, with no end',
        "Zoë's café has 1,024 <b>naïve</b> guests & a 😀. Привет!",
    ]
    voice = file_of(pin(REAL_VOICE))
    theirs = subprocess.run([sys.executable, "-c", PIPER, voice, *texts], capture_output=True, check=True).stdout
    phonemizer = Phonemizer(read_config(config_beside(voice)))
    assert [list(map(phonemizer.ids, phonemizer.sentences(text))) for text in texts] == json.loads(theirs)


@pytest.mark.full
def test_a_grid_carries_a_voice_to_another_node(tmp_path):
    voice = make_voice(tmp_path / "voice")
    body = {"model": "voice", "input": "Stop. Go!", "response_format": "pcm", "budget_ms": 60_000}
    with grid_of(a=[]) as grid:
        ok(put(grid["a"], "voice", voice))
        shutil.rmtree(voice.parent)
        grid.start("b")
        until(lambda: grid["b"].post(ROUTE, json=body).headers["Substrate-Node"] == "b")
        response = grid["b"].post(ROUTE, json=body)
        assert (computed_by(response), said_in(response.content)) == ("b", ["stˈɑːp.", "ɡˈoʊ!"])


@pytest.mark.parametrize(("kept", "counted"), [(None, 0), ([], 1000)])
async def test_sound_that_is_kept_counts_against_its_tenants_memory(kept, counted):
    (call := Call()).request, call.kept = SpeakRequest("voice", "Stop."), kept
    call.emit(Spoken(bytes(1000), 24_000))
    assert len(await anext(call)) == 1 and call.body_bytes == counted
