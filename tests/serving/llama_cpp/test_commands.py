import shlex

import pytest

import gpuprobe
from gpuprobe.errors import InputError
from gpuprobe.estimator import dispatch
from gpuprobe.job.spec import Job
from gpuprobe.units import GIB, MIB
from tests.serving.llama_cpp.models import TRAINED, describe, write, write_projector
from tests.serving.llama_cpp.support import command, notes, preflight, serving

# The keys and values of one token in all 12 layers, at 16 bits.
TOKEN = 12 * 2 * 4 * 128 * 2


def test_a_server_answers_with_its_cache_and_context(model):
    verdict = preflight(f"llama-server -m {model()} -c 16384 -np 2 -ngl 99 --port 80 --jinja --temp -1 -fa")
    found = verdict.estimate.serving
    assert (verdict.verdict, verdict.estimate.method, found.engine) == ("fits", "serving", "llama.cpp")
    assert (found.kv_cache_bytes, found.kv_cache_tokens) == (16384 * TOKEN, 16384)
    assert (found.max_concurrency, found.max_context) == (2, TRAINED)


def test_the_servers_slots_share_a_cache_unless_they_are_counted(model):
    def windowed_cells(flags):
        return (serving(f"{flags} -m {model('gemma3')} -c 16384").kv_cache_bytes * 12 // TOKEN - 2 * 16384) / 10

    assert windowed_cells("llama-server") == 4 * 1024 + 512
    assert windowed_cells("llama-server -np 4") == 4 * (1024 + 512)
    assert windowed_cells("llama-server -np 2 -kvu") == 2 * 1024 + 512
    assert windowed_cells("llama-cli") == 1024 + 512
    assert windowed_cells("llama-server --swa-full") == 16384
    assert windowed_cells("LLAMA_ARG_SWA_FULL=1 llama-server") == 16384


def test_what_stays_in_host_ram_is_counted_and_judged(model):
    line = f"llama-server -m {model()} -c 32768 -ngl 99"
    whole, without_cache = preflight(line).estimate, preflight(f"LLAMA_ARG_NO_KV_OFFLOAD=1 {line}").estimate
    assert without_cache.host_bytes - whole.host_bytes == 32768 * TOKEN
    assert [reason.code for reason in preflight(f"{line} -nkvo", host_memory="512MiB").reasons] == ["host_memory"]


def test_it_says_what_the_engine_will_choose(model):
    line = f"llama-server -m {model()}"
    assert "will choose 32,768 tokens, the model's own" in notes(preflight(line))
    shorter = preflight(line, free="2.2GiB")
    assert 4096 < shorter.estimate.serving.kv_cache_tokens < TRAINED
    assert "13 of 13 layers" in notes(shorter)
    partial = preflight(line, free="1.6GiB")
    assert (partial.verdict, partial.estimate.serving.kv_cache_tokens) == ("fits", 4096)
    assert "the rest will run on the CPU" in "".join(partial.warnings)
    assert "with experts in host RAM" in notes(preflight(f"llama-server -m {model('qwen3moe')}", free="1.9GiB"))
    assert preflight(f"{line} --fit off", free="1.6GiB").verdict == "rejected"


@pytest.mark.parametrize(
    ("architecture", "flag", "step"), [("llama", "-ngl", 1), ("qwen3moe", "--n-cpu-moe", -1), ("llama", "-c", 1)]
)
def test_advice_is_at_the_edge_of_what_fits(model, architecture, flag, step):
    words = shlex.split(f"nice llama-server -m {model(architecture)} -ngl 99 -c 32768")
    verdict = preflight({"command": words}, free="1.6GiB")
    assert verdict.verdict == "rejected"
    changed = [list(each.command) for each in verdict.suggestions]
    assert all(each[0] == "nice" and preflight({"command": each}, free="1.6GiB").fits for each in changed)

    def value(words):
        return words[words.index(flag) + 1] if flag in words else None

    (advised,) = [each for each in changed if value(each) != value(words)]
    advised[advised.index(flag) + 1] = str(int(value(advised)) + step)
    assert preflight({"command": advised}, free="1.6GiB").verdict == "rejected"


def test_a_projector_and_a_draft_model_add_to_the_need(model, tmp_path):
    line = f"llama-server -m {model()} -c 8192 -ngl 99"
    alone, projector = serving(line), write_projector(tmp_path / "mmproj.gguf")
    assert serving(f"{line} --mmproj {projector}").weights_bytes - alone.weights_bytes == 27 * 1152 * 4304 * 2
    assert serving(f"{line} --mmproj {projector} --no-mmproj-offload").weights_bytes == alone.weights_bytes
    both = serving(f"{line} -md {model()}")
    assert (both.weights_bytes, both.kv_cache_bytes) == (2 * alone.weights_bytes, 2 * alone.kv_cache_bytes)
    assert serving(f"{line} -md {model()} -ngld 0").weights_bytes == alone.weights_bytes
    with pytest.raises(InputError, match="give it with --mmproj"):
        preflight(f"llama-server -m {projector}")


@pytest.mark.parametrize(
    ("before", "flags", "gpus"),
    [
        ("", "-ts 1,1,2", 3),
        ("", "-dev CUDA1,CUDA3", 2),
        ("CUDA_VISIBLE_DEVICES=0,1", "", 2),
        ("", "-ts 1,1 -sm none", 1),
    ],
)
def test_the_command_says_how_many_gpus(model, before, flags, gpus):
    job = Job(command=tuple(shlex.split(f"{before} llama-server -m {model()} {flags}")))
    assert dispatch.read_command(job).gpus == gpus


@pytest.mark.parametrize("flags", ["--frobnicate 3", "--rpc host:1", "-ts 1,1 -sm tensor", "--spec-type draft-mtp"])
def test_what_is_not_modelled_is_listed(model, flags):
    verdict = preflight(f"llama-server -m {model()} {flags}")
    assert verdict.verdict == "unknown"
    assert len(verdict.estimate.unmodelled) == 1


def test_an_unknown_architecture_is_unknown(tmp_path):
    path = write(tmp_path / "m.gguf", *describe(), "novel")
    verdict = preflight(f"llama-server -m {path}")
    assert verdict.verdict == "unknown"
    assert "architecture 'novel'" in verdict.reasons[0].message


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("-c lots", "-c: 'lots' is not a whole number"),
        ("--cache-type-k q3", "--cache-type-k: 'q3' is not one of"),
        ("-ctv q8_0 -fa off", "needs flash attention"),
        ("-np 0", "slots from 1 to 256"),
        ("-ts a,b", "such as 3,1"),
        ("-ot '(=CPU'", "bad pattern"),
        ("-ot exps", "PATTERN=DEVICE"),
        ("-ngl", "-ngl: needs a value"),
        ("-m /no/such.gguf", "/no/such.gguf: cannot be read"),
    ],
)
def test_bad_flags_are_named(model, flags, problem):
    with pytest.raises(InputError, match=problem):
        preflight(f"llama-server -m {model()} {flags}")


def test_older_builds_have_their_own_defaults(model):
    def under(build, flags=""):
        return serving(command(f"llama-server -m {model('deepseek2')} {flags}") | {"versions": {"llama.cpp": build}})

    assert under("b6191").weights_bytes == 0
    # These builds logged 102 and 54 MiB.
    assert (under("b6999").kv_cache_bytes, under(7880, "-c 4096").kv_cache_bytes) == (102 * MIB, 54 * MIB)
    assert under("b7423").kv_cache_tokens == TRAINED


def test_an_images_tag_gives_the_build(model, tmp_path):
    folder, _, name = model().rpartition("/")
    line = f"docker run --gpus all -v {folder}:/models ghcr.io/ggml-org/llama.cpp:server-cuda-b7000 -m /models/{name}"
    assert serving(line).kv_cache_tokens == 4096


def test_a_job_file_stands_for_a_command_with_every_layer_on_the_gpu(model):
    job = {"model": model(), "seq_len": 4096, "batch_size": 3, "kv_cache_dtype": "q8_0"}
    line = f"llama-server -m {model()} -c 12288 -np 3 -ngl 99 -ctk q8_0 -ctv q8_0"
    assert serving(job) == serving(job | {"framework": "llama.cpp"}) == serving(line)
    small = preflight(job, free=0.9 * GIB // 1)
    assert small.verdict == "rejected"
    assert any(each.command and "-ngl" in each.command for each in small.suggestions)


@pytest.mark.parametrize(
    ("flags", "settings", "changed"),
    [
        ("--ctx-size 8192 -np 2 -ngl 9", {"seq_len": 1000}, "--ctx-size 2000 -np 2 -ngl 9"),
        ("-c 8192 -np 2 -kvu -ngl 9", {"batch_size": 3}, "-c 24576 -np 3 -no-kvu -ngl 9"),
        ("-c 1 -c 2", {"seq_len": 512}, "-c 512 -ngl 999"),
        ("-ngl 9 -sm none", {"gpus": 2}, "-ngl 9 -sm layer -ts 1,1"),
        ("-ngl 9 -ts 3,1", {"gpus": 1}, "-ngl 9 -ts 1"),
    ],
)
def test_settings_change_the_command(model, flags, settings, changed):
    start = ("llama-server", "-m", model())
    job = dispatch.with_settings(dispatch.read_command(Job(command=(*start, *flags.split()))), settings)
    assert job.command == (*start, *changed.split())
    assert {key: getattr(job, key) for key in settings} == settings


def test_a_plan_stops_at_the_models_own_context(model):
    (card,) = gpuprobe.plan(command(f"llama-server -m {model()} -c 4096 -np 2 -ngl 99"), gpu="RTX 4090").cards
    assert (card.min_gpus, card.max_seq_len, card.max_concurrency) == (1, TRAINED, 2)


def test_automatic_flash_attention_is_off_where_cuda_has_no_kernel(model):
    line = f"llama-server -m {model()} -c 32768 -ngl 99 -ctk q8_0"
    assert serving(line) == serving(f"{line} -fa off")
    assert serving(line).working_bytes > 4 * serving(f"{line} -ctv q8_0").working_bytes
    assert "will turn it off" in "".join(preflight(line).warnings)
    assert any("-ctv" in each.command for each in preflight(line, free="1.9GiB").suggestions)
    assert preflight(f"{line} -ctv q4_0").verdict == "unknown"
    assert preflight(f"{line} -ctv q4_0 -fa on").fits


def test_rows_share_out_every_matrix(model):
    line = f"llama-server -m {model()} -c 4096 -ngl 99"
    rows = serving(f"{line} -sm row -ts 3,1")
    assert rows.weights_bytes == pytest.approx(0.75 * serving(line).weights_bytes, rel=0.001)
    assert rows.kv_cache_bytes == serving(f"{line} -ts 3,1").kv_cache_bytes


def test_uneven_shares_are_spelled_out(model):
    assert "in the order of -ts" in "".join(preflight(f"llama-server -m {model()} -ts 3,1").warnings)
    assert "in the order of -ts" not in "".join(preflight(f"llama-server -m {model()} -ts 1,1").warnings)


def test_multi_token_prediction_adds_a_cache_and_states_but_no_weights(tmp_path):
    line = (
        f"llama-server -m {write(tmp_path / 'm.gguf', *describe('qwen35', nextn_predict_layers=1), 'qwen35')} -c 8192"
    )
    alone, one, two = (
        serving(line + flags) for flags in ("", *(f" --spec-type draft-mtp --spec-draft-n-max {n}" for n in (1, 2)))
    )
    states = two.kv_cache_bytes - one.kv_cache_bytes
    assert states == alone.kv_cache_bytes - 2 * 8192 * TOKEN // 12
    assert one.kv_cache_bytes == alone.kv_cache_bytes + states + 8192 * TOKEN // 12
    assert one.weights_bytes == alone.weights_bytes


def test_the_other_ways_to_start_the_server(model):
    flags, docker = f"-m {model('gemma3')} -c 16384", "docker run --gpus all ghcr.io/ggml-org/llama.cpp:full-cuda"
    assert serving(f"llama serve {flags}") == serving(f"{docker} --server {flags}") == serving(f"llama-server {flags}")
    assert serving(f"llama cli {flags}") == serving(f"{docker} --run {flags}") == serving(f"llama-cli {flags}")
