"""`task=doctor`: whether each policy and each fast path agrees with the plain one on this machine."""

from prectrain.doctor.report import Report, run_doctor

__all__ = ["Report", "run_doctor"]
