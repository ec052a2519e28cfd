"""The interfaces of NATTEN 0.14 to 0.17, which `graphattn.natten.legacy` exports."""
