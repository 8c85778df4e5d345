"""The tensor types of a GGUF file that automc writes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GgmlType:
    """One of ggml's number formats. A row of weights is stored in blocks, each with its own scale."""

    name: str
    bits: int
    """Of one weight's code, without its share of the scales."""
    block_size: int
    block_bytes: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    def fits(self, columns: int) -> bool:
        return columns % self.block_size == 0

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


F16 = "F16"
GGML_TYPES = {
    each.name: each
    for each in (
        GgmlType("Q2_K", 2, 256, 84),
        GgmlType("Q3_K", 3, 256, 110),
        GgmlType("IQ4_XS", 4, 256, 136),
        GgmlType("Q4_0", 4, 32, 18),
        GgmlType("IQ4_NL", 4, 32, 18),
        GgmlType("Q4_K", 4, 256, 144),
        GgmlType("Q4_1", 4, 32, 20),
        GgmlType("Q5_0", 5, 32, 22),
        GgmlType("Q5_K", 5, 256, 176),
        GgmlType("Q5_1", 5, 32, 24),
        GgmlType("Q6_K", 6, 256, 210),
        GgmlType("Q8_0", 8, 32, 34),
        GgmlType(F16, 16, 1, 2),
    )
}
"""From the smallest to the largest."""
