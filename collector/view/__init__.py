"""Looking at episodes: the browser viewer and videos."""
