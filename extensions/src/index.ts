import { cellsPlugin } from './cells';
import { jobOutputPlugin } from './jobOutput';
import { panelPlugin } from './panel';

export default [panelPlugin, cellsPlugin, jobOutputPlugin];
