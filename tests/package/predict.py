import torch
from net.config import Config
from net.model import Encoder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def main():
    torch.manual_seed(0)
    config = Config(width=32, activation="silu", data_dir="patients-2024")
    encoder = Encoder(config).to(DEVICE).eval()
    with torch.no_grad():
        for length in (5, 12, 9):
            tokens = torch.randint(config.vocabulary, (3, length))
            print(f"{encoder(tokens.to(DEVICE)).sum():.3f}")


if __name__ == "__main__":
    main()
