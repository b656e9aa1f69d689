"""The recurrent classifier runs, on messages in the format of its public data."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "sms_classifier.py"


def test_it_learns_from_messages_of_unequal_lengths(tmp_path):
    lines = [f"ham\t{'so ' * (n % 5)}see you\nspam\t{'so ' * (n % 4)}win now" for n in range(60)]
    with zipfile.ZipFile(tmp_path / "sms.zip", "w") as archive:
        archive.writestr("SMSSpamCollection", "\n".join(lines))
    command = [sys.executable, SCRIPT, tmp_path / "sms.zip", "--width", "8", "--epochs", "12"]
    shown = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert re.search(r"test accuracy 100\.00%", shown)
