from dataclasses import dataclass


@dataclass
class Config:
    width: int = 64
    depth: int = 2
    activation: str = "relu"
    vocabulary: int = 100
    data_dir: str = ""
