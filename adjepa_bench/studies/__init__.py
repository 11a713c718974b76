"""The paper's claims as studies that can be run, judged by rules that are fixed beforehand."""
