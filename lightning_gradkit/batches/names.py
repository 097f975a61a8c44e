"""What the customary names of a batch's entries say, where their shapes can't."""

import re
from functools import lru_cache


class Names:
    """A set of names, given as a pattern. Case and leading underscores do not matter."""

    def __init__(self, pattern: str) -> None:
        self._matches = lru_cache(maxsize=4096)(re.compile(f"_*(?:{pattern})", re.IGNORECASE).fullmatch)

    def __contains__(self, name: str) -> bool:
        return self._matches(name) is not None


# Entries that belong to the whole batch, even if they are as long as it is.
PER_CLASS = Names(r"class_?(weights|freq\w*|counts|priors?)|pos_weight|id2label|vocab\w*|(label|feature|column)_names")
# So does a pandas Index with one of these names.
COLUMN_LABELS = Names(r"(\w+_)?(cols|columns)")
SETTINGS = Names(r"(\w+_)?(config|cfg|conf|hparams|hyper_?parameters|settings)")

# Entries that belong to the whole batch if they are not as long as it is.
CONSTANTS = Names(r"(\w+_)?(mean|std|var|scale|shift)|class_?\w*|classes|columns|palette|temperature|causal_mask")
METADATA = Names(r"(\w+_)?(meta|metadata|info|stats|statistics)")
BROADCAST = Names(r"\w*(mask|position_ids|positions|pos(ition)?_emb\w*)")

# Entries that point at other rows, so that a cut would leave them pointing at the wrong ones.
LINKS = Names(r"\w*edge_index|edges|edge_list|senders|receivers|parents?(_idx|_index)?")
PAIRWISE = Names(r"adj|adj_\w+|adjacency\w*|laplacian|pairwise\w*|similarit(y|ies)\w*")

# Entries that say where each sample of a packed tensor lies.
CUMULATIVE = Names(r"(\w+_)?(cu_seq_?lens?|cu_lens|ptr|indptr|row_splits)(_\w+)?")
OFFSETS = Names(r"(\w+_)?offsets?")
LENGTHS = Names(r"(\w+_)?(lengths?|lens|seqlens|sizes|counts|n_node|num_nodes|num_atoms|natoms)")
SAMPLE_IDS = Names(r"seq_idx|(\w+_)?batch|batch_(idx|index|ids|indices)|(graph|sequence|segment|bag)_(idx|index|ids?)")
POSITIONS = Names(r"position_ids")

# Numbers that describe the batch, and so must describe a chunk.
BATCH_SIZE = Names(
    r"batch_?size|bsz|bs|(n|num)_?(samples|sentences|examples|graphs|rows|seqs|sequences)|(batch_)?shape"
)
OWN_LENGTH = Names(r"n|b|size|len|length|count")
LONGEST = Names(r"max_(seq_?)?len(gth)?(_\w+)?")
TOTAL = Names(r"(n|num|total)_?(tokens|nodes)")
