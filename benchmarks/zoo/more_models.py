"""Other architectures, to see whether what was tuned on the first ones carries over.

python run.py --engines weftgrad-onnx onnxruntime openvino --models more_models.py
"""

from models import image, recurrent, transformer

LLAMA = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 8, "num_key_value_heads": 2}
DEBERTA = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 4}
DEBERTA |= {"num_attention_heads": 6, "relative_attention": True, "position_buckets": 256}
MODELS = {
    "densenet": image("densenet121"),
    "inception": image("inception_v3", 299, 1),
    "regnet": image("regnety_008"),
    "resnext": image("resnext50_32x4d"),
    "mobilevit": image("mobilevit_xs", 256),
    "cspdarknet": image("cs3darknet_m", 256),
    "ghostnet": image("ghostnet_100"),
    "gru": recurrent("GRU", (8, 200, 128)),
    "segformer": transformer("segformer", (1, 3, 256, 256), None),
    "llama": transformer("llama", (1, 128), **LLAMA),
    "deberta": transformer("deberta-v2", (1, 128), pos_att_type=["p2c", "c2p"], **DEBERTA),
}
