"""The seams: an option is one declaration, and a decoder or a coupling is one file."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import cftokens

COUPLING = """
from cftokens.sampling.couplings.step import StepCoupling


class Shifted(StepCoupling):
    def row(self, index):
        return super().row(index + 1)


COUPLING = Shifted
"""
DECODER = """
from cftokens.engine.decoders import plain


def decode(batch, rows):
    for finished in plain.decode(batch, rows):
        rows[0].count(patience=rows[0].sampler.settings.patience)
        yield finished
"""
OPTION = '    patience: int = _decoder(1, int, "How long to wait.", range=_COUNT, only="patient")\n'


def test_a_new_option_decoder_and_coupling_reach_the_command_and_the_trace(folders):
    package = Path(shutil.copytree(Path(cftokens.__file__).parent, "copy/cftokens"))
    (package / "sampling/couplings/shifted.py").write_text(COUPLING)
    (package / "engine/decoders/patient.py").write_text(DECODER)
    settings = package / "options/settings.py"
    settings.write_text(settings.read_text().replace("    token_metric:", OPTION + "    token_metric:"))
    line = "-m cftokens generate Hi --coupling shifted --decoder patient --patience 3 --max-new-tokens 4 --json --model"
    done = subprocess.run(
        [sys.executable, *line.split(), folders["a"]], capture_output=True, env=os.environ | {"PYTHONPATH": "copy"}
    )
    assert b'"patience":3' in done.stdout and b'"patience":12' in done.stdout, done.stderr
    assert b'"coupling":"shifted"' in done.stdout
