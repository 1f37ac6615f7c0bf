import numpy as np
import pytest
import soundfile

from fedmm_audit.data.signals import read_signal, standardize_channels
from fedmm_audit.errors import InputError

VALUES = np.array([[1.5, 7], [2.5, 7], [6.5, 7]])
EXPECTED = pytest.approx(np.array([[-2, 0], [-1, 0], [3, 0]]) / np.sqrt(14 / 3), abs=1e-4)


def test_channels_are_standardized_over_the_kept_steps():
    assert read_signal(np.vstack([VALUES, [99, 99]]), 3) == EXPECTED


def test_npy(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    assert read_signal(tmp_path / "a.npy", 10) == EXPECTED
    np.save(tmp_path / "flat.npy", np.arange(5, dtype=np.int16))
    assert read_signal(tmp_path / "flat.npy", 10).shape == (5, 1)


def test_pickles_are_not_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, {}]))
    with pytest.raises(ValueError, match="Python objects"):
        read_signal(tmp_path / "a.npy", 10)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,7\n2.5,7\n6.5,7",
        "\ufeffx,y\r\n1.5,7\r\n\r\n2.5,7\r\n6.5,7\r\n,\r\n",
        "Wrist sensor\nx;y\n1,5;7\n2,5;7\n6,5;7\n",
        "Time\tx\ty\n0:00\t1.5\t7\n0:01\t2.5\t7\n0:02\t6.5\t7\n",
        "x,time,y,\ng,s,g,\n1.5,0,7,\n2.5,1,7,\n6.5,2,7,\n",
        "Time (s),x,y\n0,1.5,−7\n1,2.5,−7\n2,6.5,−7\n",
        ",x,y\n0,1.5,7\n1,2.5,7\n2,6.5,7\n",
        "Time series,\nx,y\n1.5,7\n2.5,7\n6.5,7\n",
        "Wrist sensor,,\n,x,y\n0,1.5,7\n1,2.5,7\n2,6.5,7\n",
        "t,x,y\n0,1.5,7,\n1,2.5,7,\n2,6.5,7,\n",
        "0,1\n1.5,7.0\n2.5,7.0\n6.5,7.0\n",
        ",0,1\n0,1.5,7\n1,2.5,7\n2,6.5,7\n",
        "x,y\n\uff11\uff0e\uff15,\uff17\n2.5,7\n6.5,7\n",
        "  1.5   7 \n  2.5   7 \n  6.5   7 \n",
    ],
)
def test_delimited_files(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_signal(tmp_path / "a.csv", 10) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,nan\n", "NaN.*step 2"),
        ("1,2\n3,\n", "NaN.*step 2"),
        ("1,oops\n3,4\n", "not a number on line 1, column 2"),
        ("1,2\n1e300,4\n", "infinite value at step 2"),
        ("1,2\n3,4,5\n", "3 cells on line 2"),
        ("1,5\n2\n6,5\n", "data.decimal_mark=comma"),
        ("1,5\n2,5\n6\n", "comma in a number on line 1.*data.decimal_mark=comma"),
        ("1,5\t7\n2,5\t7\n", "comma in a number on line 1.*data.decimal_mark=comma"),
        ("999,5;7\n1.000;7\n", "point in a number on line 2"),
        ("x,y\n1,5,7,0\n2,5,7,0\n", "2 cells in its header, but 4 on line 2"),
        ("Time (s) x\n0 1.5\n1 2.5\n", "3 cells in its header, but 2 on line 2"),
        ("ecg\nn/a\n1.5\n2.5\n", "not a number on line 2"),
        ("ecg\n#DIV/0!\n1.5\n2.5\n", "not a number on line 2"),
        ("t,x,y\n0,1.5,\n1,2.5,\n", "empty or infinite value at step 1"),
        ("time\n1\n2\n", "only time or index columns"),
        ("x,y\n", "no numbers"),
        ("", "no numbers"),
    ],
)
def test_invalid_files(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_signal(tmp_path / "a.csv", 10)


def test_files_whose_columns_differ_in_order_are_rejected(prepare_manifest, tmp_path):
    for header in ("x,y", "y,x", "u,v"):
        (tmp_path / f"{header[0]}.csv").write_text(f"{header}\n1,2\n3,5\n")
    with pytest.raises(InputError, match=r"read:\n  row 4, signal .* in another order[^\n]*$"):
        prepare_manifest("label,signal\na,x.csv\na,u.csv\nb,y.csv\n")


def read_text_signal(directory, text, decimal_mark=None):
    (directory / "a.csv").write_text(text, "utf-8")
    return read_signal(directory / "a.csv", 10, decimal_mark)


@pytest.mark.parametrize("title", ["", "ecg\n", "Wrist sensor,\n"])
def test_a_comma_that_may_be_either_needs_the_decimal_mark(tmp_path, title):
    text = f"{title}1,50\n2,50\n6,50\n"
    with pytest.raises(ValueError, match=r"one value or two channels.*data\.decimal_mark=comma"):
        read_text_signal(tmp_path, text)
    assert read_text_signal(tmp_path, text, "point") == EXPECTED
    assert read_text_signal(tmp_path, text, "comma") == pytest.approx(
        standardize_channels(VALUES[:, :1])
    )


@pytest.mark.parametrize("delimiter", ["\t", " ", "|", ";"])
def test_decimal_commas_with_any_other_delimiter(tmp_path, delimiter):
    text = "x y\n1,5 7\n2,5 7,0\n6,5 7\n".replace(" ", delimiter)
    assert read_text_signal(tmp_path, text, "comma") == EXPECTED


@pytest.mark.parametrize("text", ["x,y\n1,7\n2,7\n6,7\n", "1,-7\n2,-7\n6,-7\n"])
def test_two_integer_channels_that_cannot_be_decimals_need_no_setting(tmp_path, text):
    assert read_text_signal(tmp_path, text) == EXPECTED


def test_the_decimal_mark_is_part_of_the_cache_key(prepare_manifest, tmp_path):
    (tmp_path / "a.csv").write_text("1,50\n2,25\n6,75\n")
    for decimal_mark, channel_count in {"comma": 1, "point": 2}.items():
        dataset = prepare_manifest("label,signal\na,a.csv\nb,a.csv\n", decimal_mark=decimal_mark)
        assert dataset.schema.modalities[0].shape == (3, channel_count)


@pytest.mark.parametrize(
    "header",
    [
        *("TimeMs", "t (s)", "T[ms]", "t_sec", "time_µs", "TimestampUTC", "ElapsedTime", "ts"),
        *("seconds_elapsed", "DateTime", "millis", "Unnamed: 0", "Zeit (s)", "SampleTimeFine"),
        *("sample", "Frame No", "PacketCounter"),
    ],
)
def test_a_time_column_is_not_a_channel(tmp_path, header):
    assert read_text_signal(tmp_path, f"{header},x,y\n0,1.5,7\n20,2.5,7\n41,6.5,7\n") == EXPECTED


@pytest.mark.parametrize("header", ["T3", "T (°C)", "temp", "tilt", "steps", "voltage"])
def test_a_rising_sensor_is_a_channel(tmp_path, header):
    assert read_text_signal(tmp_path, f"{header},y\n1.5,7\n2.5,7\n6.5,7\n") == EXPECTED


@pytest.mark.parametrize("header", ["reaction_time", "RR (ms)", "sample"])
def test_a_measured_duration_is_a_channel(tmp_path, header):
    assert read_text_signal(tmp_path, f"t,{header}\n0,810\n1,790\n2,830\n").shape == (3, 1)


@pytest.mark.parametrize("shape", [(1,), (1, 3), (1, 500)])
def test_one_time_step_is_rejected(shape):
    with pytest.raises(ValueError, match="one time step"):
        read_signal(np.ones(shape), 10)


@pytest.mark.parametrize(
    ("column", "file_name", "options", "message"),
    [
        ("signal", "ramp.npy", {"max_length": {"signal": 1}}, "must be at least 2"),
        ("audio", "long.wav", {"max_length": {"audio": 1}}, "must be at least 2"),
        ("audio", "short.wav", {}, "every record of audio into zeros"),
        ("signal", "constant.npy", {}, "every record of signal into zeros"),
        ("signal", "tesla.npy", {}, "every record of signal into zeros"),
    ],
)
def test_a_modality_of_zeros_is_rejected(
    prepare_manifest, tmp_path, column, file_name, options, message
):
    for name, values in {"ramp": VALUES, "constant": np.ones(9), "tesla": VALUES * 1e-12}.items():
        np.save(tmp_path / name, values)
    for name, sample_count in {"short": 400, "long": 4000}.items():
        soundfile.write(tmp_path / f"{name}.wav", np.sin(np.arange(sample_count)), 16000)
    with pytest.raises(InputError, match=message):
        prepare_manifest(f"label,{column}\na,{file_name}\nb,{file_name}\n", **options)
