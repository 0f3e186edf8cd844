"""Checking a step's outcome against fp32, finding the line at which it goes wrong, and searching for a cure."""

from prectrain.audit.auditor import Auditor
from prectrain.audit.findings import Finding, advice, input_fault

__all__ = ["Auditor", "Finding", "advice", "input_fault"]
