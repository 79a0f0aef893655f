import { cellsPlugin } from './cells';
import { panelPlugin } from './panel';

export default [panelPlugin, cellsPlugin];
