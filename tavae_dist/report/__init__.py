"""Tables and plots of runs and sweeps, written as HTML, Markdown, LaTeX and CSV."""
