// The server renders every page. These modules keep it current and send its forms.
import "./actions.js";
import "./charts.js";
import "./filters.js";
import "./live.js";
