"""Annotated assignments with which mypy checks each study module against its protocol.

No command imports this module, because it loads every study.
"""

from jaxrl_poison.studies import (
    audit,
    backdoors,
    calibration,
    deep_arena,
    random_walk,
    reservoir,
    resilience,
    robustness,
    scan,
    simulate,
    surfaces,
    tabular_arena,
    theorems,
    train,
)
from jaxrl_poison.studies._common.protocol import DeepPresetStudy, PresetStudy, ReportStudy, Study

AUDIT: Study[audit.Config] = audit
BACKDOORS: DeepPresetStudy[backdoors.Config] = backdoors
CALIBRATION: DeepPresetStudy[calibration.Config] = calibration
DEEP_ARENA: DeepPresetStudy[deep_arena.Config] = deep_arena
RANDOM_WALK: PresetStudy[random_walk.Config] = random_walk
RESERVOIR: PresetStudy[reservoir.Config] = reservoir
RESILIENCE: DeepPresetStudy[resilience.Config] = resilience
ROBUSTNESS: Study[robustness.Config] = robustness
SCAN: Study[scan.Config] = scan
SIMULATE: Study[simulate.Config] = simulate
SURFACES: Study[surfaces.Config] = surfaces
TABULAR_ARENA: PresetStudy[tabular_arena.Config] = tabular_arena
THEOREMS: PresetStudy[theorems.Config] = theorems
TRAIN: Study[train.Config] = train
REPORTS: tuple[ReportStudy, ...] = (audit, robustness, surfaces)
