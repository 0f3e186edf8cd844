"""Checking a step's outcome against fp32, finding the line at which it goes wrong, and searching for a cure."""

from prectrain.audit.auditor import Auditor
from prectrain.audit.explain import advice, input_fault
from prectrain.audit.findings import Finding, percent

__all__ = ["Auditor", "Finding", "advice", "input_fault", "percent"]
