import pytest

from tests.support.releases import OPEN
from tiwizi.evaluation.testsets import load_builtin_prompts
from tiwizi.manifest import Manifest
from tiwizi.profiles import load_profile
from tiwizi.release import create_release

CHAT = (
    "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="session")
def tokenizer():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    prompts = load_builtin_prompts(load_profile("kab"))
    trained.train_from_iterator(prompts, 400, special_tokens=["<|endoftext|>"], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>")


@pytest.fixture(scope="session")
def make_model(tokenizer):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    def make(seed=0):
        torch.manual_seed(seed)
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=128,
            initializer_range=0.3,
            bos_token_id=0,
            eos_token_id=0,
        )
        return LlamaForCausalLM(config).eval()

    return make


@pytest.fixture(scope="session")
def write_model(tokenizer, make_model):
    """Saves a tiny model as a release, by default with a chat template."""

    def write(out, model=None, template=CHAT, inputs=(OPEN,), own_tokenizer=tokenizer):
        with create_release(out) as writer:
            (model or make_model()).save_pretrained(writer.directory)
            own_tokenizer.save_pretrained(writer.directory)
            if template:
                (writer.directory / "chat_template.jinja").write_text(template)
            writer.finish(Manifest(kind="model", title="Tiny", language="kab_Latn", inputs=list(inputs)))
        return out

    return write
