"""The families of transformers' models whose layers are fused."""

from fusedml.patching.families.bert import BERT
from fusedml.patching.families.distilbert import DISTILBERT
from fusedml.patching.families.electra import ELECTRA
from fusedml.patching.families.roberta import ROBERTA, XLM_ROBERTA
from fusedml.patching.families.vit import VIT

# By the name of the module that defines their classes.
FAMILIES = {family.module: family for family in (BERT, ROBERTA, XLM_ROBERTA, ELECTRA, DISTILBERT, VIT)}
